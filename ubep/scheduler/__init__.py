"""Makes the plan that every back end obeys, plans FAST, and places experts."""

from ubep.scheduler._fast import FastPlan, Stage, fast_plan
from ubep.scheduler._place import place_experts
from ubep.scheduler._topology import Topology

__all__ = ["FastPlan", "Stage", "Topology", "fast_plan", "place_experts"]
