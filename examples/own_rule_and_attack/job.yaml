f: 2
steps: 100
rule: plugins.py:near_median
attack: {name: plugins.py:overshoot, strength: 8}
