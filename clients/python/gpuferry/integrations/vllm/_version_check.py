"""Importing this fails unless the plug-ins fit the installed vLLM.

They use parts of vLLM that change with each release, and a misfit could load wrong weights.
"""

from importlib.metadata import version

FITS = "0.35"

if not (installed := version("vllm")).startswith(f"{FITS}."):
    raise ImportError(f"gpuferry's plug-ins fit vLLM {FITS}, but vLLM {installed} is installed")
