"""What all threads share."""

import os
import threading

from eagerbackend._ir import pending

# Guards the queue, every cell, and every device.
lock = threading.RLock()
queue = pending.Queue()

os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
