from edgessm.harness.sweep.job import serve
from edgessm.targets.messages import answer, tell

answer(lambda: serve(tell))
