"""The graph that passes edit, and the probes that evaluate it. There is no pass here."""
