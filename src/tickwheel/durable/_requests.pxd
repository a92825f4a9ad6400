cpdef to_upsert_request(request, wall_ns)
cpdef tuple parse_due_time(request, wall_ns)
cpdef bytes encode_body(payload, schedule, retry)
cpdef to_schedule_request(item)
