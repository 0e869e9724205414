"""Safetensors files as regions. This process opens them, and the daemon reads and writes them."""
