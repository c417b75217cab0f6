"""`export`: writes verified programs into a Python module that runs them without the lab.

The module's runtime is in `kernel_lab_client/exported/`.
"""
