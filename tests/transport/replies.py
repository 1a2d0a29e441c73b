import torch

from quorumsgd.link.base import as_result
from quorumsgd.messages import Failure
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.reply_checks import ResultChecks
from quorumsgd.task import Form, Task

FORM = Form({"row": 3})


def failure_of(reply, request):
    """Check a reply as the server does."""
    checks, gathered = ResultChecks(torch.float32, torch.float32), Gathered(FORM, {"row": torch.empty(1, 3)})
    result = checks.in_form(as_result(Task.asked_by(request, 0), reply), FORM)
    if isinstance(result, Failure):
        return result
    checks.admit(0, result, gathered)
    return gathered.failures.get(0)
