"""Turns a topology, shapes and a worker count into the plan that every back end obeys, and plans FAST."""

from ubep.scheduler._fast import FastPlan, Stage, fast_plan
from ubep.scheduler._topology import Topology

__all__ = ["FastPlan", "Stage", "Topology", "fast_plan"]
