"""Timing: one SimPy process for each unit of each core, over the L2 and HBM that they share."""

from npusim.timing.engine import Timer, simulate
from npusim.timing.record import CoreTimes, LaunchTiming, PipeTime, Timing

__all__ = ["CoreTimes", "LaunchTiming", "PipeTime", "Timer", "Timing", "simulate"]
