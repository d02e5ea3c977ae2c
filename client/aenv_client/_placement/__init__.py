"""Which node a sandbox goes to.

The choice itself is one atomic script in Redis, `aenv_broker/records/placement.py`. It reserves
room on the least loaded node that suits, and favours one that has lately had the same source.

create, fork, drain    say what room they need, as a `Demand`, and send the chosen node its task
reserve                asks the script, and asks again if the node refuses or dies
waiting_list           waits in line while the suitable nodes are full
"""
