"""The host's side of running a kernel: device arrays, their memory, and launches.

executor.py            what every executor can do, as one protocol
emulator_executor.py   the emulator
numba_executor.py      Numba's simulator, and all that a GPU has in common with it
gpu_executor.py        a GPU, with pool.py for its memory and gpu_interop.py for other libraries'
choice.py              which of the three this process uses, and which kernels
arrays.py              `DeviceArray`
launch.py              a launch of one of the tuned kernels
"""
