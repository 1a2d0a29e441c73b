from quorumsgd.config.values import TargetScale as TargetScale
