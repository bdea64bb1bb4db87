"""Runs the program in its arguments, and then prints its time and peak memory as a line of JSON.

This is a process of its own because a child's peak memory starts at its parent's size, and a benchmark is large.
"""

import json
import resource
import subprocess
import sys
import time


def main() -> None:
    began = time.perf_counter()
    status = subprocess.run(sys.argv[1:], check=False).returncode
    seconds = time.perf_counter() - began
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    report = {
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * rss_unit_bytes,
    }
    print("\n" + json.dumps(report))
    sys.exit(status)


if __name__ == "__main__":
    main()
