"""Turns one element's work, a jaxpr over small arrays, into the scalar code that the CPU and the GPU both run."""
