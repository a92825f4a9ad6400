"""Time parsing, recurrence and retry rules, as pure functions shared by in-process and durable timers."""
