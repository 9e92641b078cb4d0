"""Pure decisions: no I/O, and the clock is passed in."""
