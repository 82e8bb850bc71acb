"""The stage Attach: give a source the head that its task needs, so that all later stages see one graph."""
