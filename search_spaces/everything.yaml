# Also what needs a compiler where it is served, and what only shrinks the download.
launch: [plain, pinned, graphs, autotuned]
sparsity: [0, 0.3]
options: [parts, transformer, percentile, entropy, per-tensor, tensorrt, extended, unoptimised,
          channels-last, folded, autocast, two-of-four, compiled]
