"""The GPU target: one HIP source, built by hipRTC for AMD, by NVRTC for NVIDIA, or by g++ for the emulator."""
