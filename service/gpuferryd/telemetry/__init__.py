"""Metrics, probes, logs, and what `gpuferry status` and `gpuferry doctor` show."""
