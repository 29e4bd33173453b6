"""The GPU path: on the pretend GPU everywhere, and on CUDA where there is one."""
