"""Turns a topology, shapes and a worker count into the plan that every back end obeys."""

from ubep.scheduler._topology import Topology

__all__ = ["Topology"]
