# Every runtime and technique. Combinations that the hardware or a runtime lacks drop out.
# A space of your own needs only the keys that differ from these.
runtime: [torch, onnxruntime, openvino]
quantization: [none, dynamic, static]
pruning: [0, 0.1, 0.25, 0.5]
precision: [fp32, bf16, fp16]
fusion: [true, false]
batch_size: [1, 8, 16, 32, 64, 256]
threads: auto
streams: auto
