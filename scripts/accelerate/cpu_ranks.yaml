# Ranks on a machine without a GPU. MULTI_CPU would need MPI; this launcher starts them itself, and they use gloo.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
