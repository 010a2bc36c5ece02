from edgessm.targets.messages import answer, tell
from edgessm.workflows.sweep.job import serve

answer(lambda: serve(tell))
