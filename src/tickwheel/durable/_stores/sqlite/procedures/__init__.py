"""The atomic write steps, as stored procedures: temporary views whose INSTEAD OF triggers do the work.

apsw releases the GIL for each statement and each result row, and behind busy threads it can wait a second to get it
back. One statement runs any number of calls of a procedure and commits them, so the write lock is never held during
that wait. The results are read afterwards, from a temporary table. None of this is stored in the database file.

Arguments and results are JSON, in which a blob is a hexadecimal string. A condition of the form `(SELECT ...)` is
evaluated once, not for each row.
"""
