"""Leases: tokens for one selection and a set number of transfers, and their holders."""
