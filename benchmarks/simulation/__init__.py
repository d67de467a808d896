"""An agent, its faults and three supervisors, in virtual time. Start reading at `world.py`."""
