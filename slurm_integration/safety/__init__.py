"""The safety net: a trimmed job that goes wrong runs once more, as its owner asked for it.

All but `feature` runs in a node's epilog, without the service, on the standard library alone.
"""
