cpdef decode_body(body)
cpdef tuple decode_row_fields(row)
cpdef bint is_valid_timestamp(unix_us) except -1
cpdef to_record(topic, row)
cpdef to_datetime(unix_us)
