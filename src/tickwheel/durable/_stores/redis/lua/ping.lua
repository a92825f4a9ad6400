#!lua
-- The server refuses a script without flags if it could not store a new timer: on a replica, or with no memory or disk.
return 0
