# What is safe to serve anywhere. Combinations that the hardware or a runtime lacks drop out.
# A space of your own needs only the keys that differ from these.
runtime: [torch, onnxruntime, openvino, inductor]
quantization: [none, dynamic, smoothed, static, int4, fp8]
pruning: [0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.67, 0.74, 0.8, 0.85, 0.9]
downsampling: [0, 0.25, 0.4, 0.45, 0.5, 0.55, 0.6, 0.67]
escalation: [0, 0.02, 0.05, 0.08, 0.11, 0.15, 0.2, 0.25, 0.3, 0.4]
sparsity: [0]
spared: [0, 0.1, 0.25, 0.5]
options: [parts, transformer, percentile, entropy, per-tensor, tensorrt, extended, unoptimised,
          channels-last, folded, autocast, two-of-four]
recovery: true
precision: [fp32, bf16, fp16, tf32]
fusion: [true, false]
launch: [plain, pinned, graphs]
batch_size: [1, 8, 16, 32, 64, 256]
threads: auto
streams: auto
