"""Plug-ins for engines. Each imports its engine, so nothing here is imported unasked."""
