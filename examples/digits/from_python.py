"""The same search as autotune.yaml's, on a live module and a DataLoader."""

import digits
from torch.utils.data import DataLoader

import autotune

loader = DataLoader(digits.data(), batch_size=64)
result = autotune.search(digits.model(), loader, budget="2m", name="digits")

print(result.trials.sort_values("ms_per_row")[["recipe", "ms_per_row", "accuracy_kept"]])
images, labels = next(iter(loader))
print((result.load().predict(images.numpy()).argmax(axis=1) == labels.numpy()).mean())
