"""The `tickwheel` logger, which every layer writes to."""

import logging

logger = logging.getLogger("tickwheel")
