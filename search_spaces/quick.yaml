# The recipes that usually win, for short budgets.
runtime: [onnxruntime, openvino, inductor]
pruning: [0]
downsampling: [0]
options: [parts]
fusion: [true]
batch_size: [1, 32, 256]
