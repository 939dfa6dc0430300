"""A NeMo Gym resources server: add numbers to a session's total until it is the row's target."""

from fastapi import Request
from nemo_gym.base_resources_server import (
    BaseMultiRewardVerifyResponse,
    BaseResourcesServerConfig,
    BaseVerifyRequest,
    SimpleResourcesServer,
)
from nemo_gym.judge import JudgeError
from nemo_gym.server_utils import SESSION_ID_KEY
from pydantic import BaseModel


class Add(BaseModel):
    n: int


class Seed(BaseModel):
    start: int


class Attempt(BaseVerifyRequest):
    target: int
    fault: str | None = None


class Verdict(BaseMultiRewardVerifyResponse):
    total: int
    items: int


class Tally(SimpleResourcesServer):
    ray_enabled = False
    config: BaseResourcesServerConfig
    totals: dict[str, int] = {}

    def setup_webserver(self):
        app = super().setup_webserver()
        app.post("/add")(self.add)
        return app

    async def seed_session(self, request: Request, body: Seed):
        self.totals[request.session[SESSION_ID_KEY]] = body.start
        return {}

    async def add(self, request: Request, body: Add):
        self.totals[request.session[SESSION_ID_KEY]] += body.n
        return self.totals[request.session[SESSION_ID_KEY]]

    async def verify(self, request: Request, body: Attempt):
        if body.fault == "judge":
            raise JudgeError("the judge is down")
        if body.fault == "raise":
            raise KeyError("the verifier broke")
        total = self.totals[request.session[SESSION_ID_KEY]]
        hit = float(total == body.target)
        figures = {"reward": hit, "reward_components": {"hit": hit}, "total": total, "items": len(body.response.output)}
        return Verdict(**body.model_dump(), **figures)


if __name__ == "__main__":
    Tally.run_webserver()
