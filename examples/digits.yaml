# 9 workers, of which 2 send their gradient times -10. `make demo` runs it with two rules.
workers: 9
f: 2
attack: reverse
rule: median
data: digits
steps: 100
eval_every: 25
