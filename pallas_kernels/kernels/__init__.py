"""Schedules: which thread visits which element, and how the results combine.

The work of an element, and its addresses, come in as plain callables, so one schedule serves many operations.
"""
