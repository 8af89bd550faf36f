"""This package has what probes share: stand-ins, traces, comparisons, and all that a verdict rests on."""
