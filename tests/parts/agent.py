"""An agent whose health depends on its state. Usage: agent.py STATE CONTROL file|socket|none

In STATE, `poison` says how it fails at once (crash or hang), and `dormant` kills it at every start.
In CONTROL, `outage` kills it whatever the state, `quit` ends it well, and `drain` keeps it going after SIGTERM.
It appends to CONTROL/starts its PID and the files that it found.
"""

import json
import os
import signal
import socket
import sys
import time

state, control, heartbeat = sys.argv[1:4]


def read(path):
    try:
        with open(path, errors="replace") as file:
            return file.read(100)
    except OSError:
        return None


def drain(*_):
    if read(f"{control}/drain") is not None:
        open(f"{control}/draining", "w").close()
        while read(f"{control}/drain") is not None:
            time.sleep(0.02)
        with open(f"{state}/drained", "w") as file:
            file.write("yes")
    os._exit(143)


def beat():
    if heartbeat == "file":
        os.utime(os.environ["ROLLBACKD_HEARTBEAT"])
    elif heartbeat == "socket":
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(os.environ["ROLLBACKD_SOCKET"]) == 0:
                connection.sendall(b"POST /v1/heartbeat HTTP/1.0\r\n\r\n")
                connection.recv(1000)


signal.signal(signal.SIGTERM, drain)
names = os.listdir(state) if os.path.isdir(state) else []
files = {name: text for name in names if (text := read(f"{state}/{name}")) is not None}
with open(f"{control}/starts", "a") as log:
    log.write(
        json.dumps({"pid": os.getpid(), "time": time.time(), "files": files, "socket": os.environ["ROLLBACKD_SOCKET"]})
        + "\n"
    )
if "dormant" in files:
    sys.exit(4)
while read(f"{control}/quit") is None:
    poison = read(f"{state}/poison")
    if poison == "crash" or read(f"{control}/outage") is not None:
        sys.exit(3)
    if poison == "hang":
        time.sleep(600)
    beat()
    time.sleep(0.05)
