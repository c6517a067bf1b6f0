name: digits
model: digits.py:model
data: digits.py:data
