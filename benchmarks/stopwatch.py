"""Runs a command, then prints a line with its seconds and peak memory in bytes: `stopwatch.py CMD...`.

Linux counts the parent's memory in a child's peak, so the parent has to be a process as small as this one.
"""

import os
import sys
import time

if __name__ == "__main__":
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
    print(f"\n{time.perf_counter() - began} {usage.ru_maxrss * 1024}")
    sys.exit(os.waitstatus_to_exitcode(status))
