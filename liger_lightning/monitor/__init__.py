"""Private: what the monitors measure and the guard checks. Knows no trainer; see `observer` first."""
