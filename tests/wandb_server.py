"""A stand-in for W&B's server on loopback, which answers the real client. Methods are named for its GraphQL operations.

As the service does, it writes the lines of a run's history at the offset that the client names.
"""

import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "1", "internalId": "1", "name": "p", "entity": {"id": "1", "name": "team"}}


@dataclass
class Run:
    fields: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    endings: list = field(default_factory=list)  # "preempting", and exit codes

    @property
    def config(self):
        return {key: item["value"] for key, item in json.loads(self.fields["config"]).items()}

    def series(self, key):
        return [(row["trainer/global_step"], row[key]) for row in self.rows if key in row]


class Server:
    def __init__(self):
        self.runs, self.files, self.artifacts, self.committed = defaultdict(Run), {}, {}, set()
        self.received = b""
        self.stop_pressed, self.sweep, self.trials = False, {}, []
        self.port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40}

    def start(self):
        self.http = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self.http.owner, self.port = self, self.http.server_port
        threading.Thread(target=self.http.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self.http.shutdown()
        self.http.server_close()

    def stream(self, run, files=None, preempting=False, complete=False, exitcode=None, **_):
        for name, chunk in (files or {}).items():
            lines = [json.loads(line) for line in chunk["content"]]
            if name == "wandb-history.jsonl":
                assert chunk["offset"] <= len(run.rows)
                run.rows[chunk["offset"] : chunk["offset"] + len(lines)] = lines
            elif name == "wandb-summary.json":
                run.summary = lines[-1]
        run.endings += ["preempting"] * preempting + [exitcode] * complete
        return {"stopped": self.stop_pressed}

    def Viewer(self, **_):
        return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}

    GetDefaultEntity = Viewer

    def UpsertBucket(self, **fields):
        run = self.runs[name := fields["name"]]
        run.fields |= {key: value for key, value in fields.items() if value is not None}
        bucket = {"id": name, "name": name, "displayName": run.fields.get("displayName"), "project": PROJECT}
        return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.rows)}}}

    def RunResumeStatus(self, name, **_):
        if name not in self.runs:
            return {"model": {"bucket": None}}
        run = self.runs[name]
        bucket = {
            "id": name,
            "name": name,
            "config": run.fields["config"],
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.rows),
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }
        return {"model": {"bucket": bucket}}

    def CreateRunFiles(self, run, files, **_):
        places = [{"name": name, "uploadUrl": f"{self.url}/{run}/{name}"} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": places}}

    def SweepWithRuns(self, **_):
        return {"project": {"sweep": {"config": json.dumps(self.sweep), "runs": {"edges": []}}}}

    def CreateAgent(self, **_):
        return {"createAgent": {"agent": {"id": "1"}}}

    def Heartbeat(self, runState, **_):
        commands = [] if json.loads(runState) else [{"type": "exit"}]
        if commands and self.trials:
            name, parameters = self.trials.pop(0)
            arguments = {key: {"value": value} for key, value in parameters.items()}
            commands = [{"type": "run", "run_id": name, "program": self.sweep.get("program"), "args": arguments}]
        return {"agentHeartbeat": {"commands": json.dumps(commands)}}

    def ArtifactType(self, **_):
        return {"project": {"artifact": None}}

    def CreateArtifact(self, input):
        self.artifacts[name := input["artifactCollectionName"]] = input
        return {"createArtifact": {"artifact": {"id": name, "state": "PENDING", "artifactSequence": {}}}}

    def CreateArtifactManifest(self, artifactID, **_):
        file = {"id": "1", "uploadUrl": f"{self.url}/{artifactID}/manifest", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": file}}}

    def CreateArtifactFiles(self, input):
        places = [f"{self.url}/{file['artifactID']}/{file['name']}" for file in input["artifactFiles"]]
        edges = [{"node": {"uploadUrl": url, "uploadHeaders": [], "artifact": {"id": "1"}}} for url in places]
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def CommitArtifact(self, artifactID):
        self.committed.add(artifactID)
        return {"commitArtifact": {"artifact": {"id": artifactID, "digest": self.artifacts[artifactID]["digest"]}}}

    def ArtifactMembershipByName(self, name, **_):
        if (name := name.partition(":")[0]) not in self.committed:
            return {"project": {"artifactCollectionMembership": None}}
        collection = {"__typename": "ArtifactSequence", "name": name, "project": PROJECT}
        common = {"id": name, "versionIndex": 0, "createdAt": "2027-01-01T00:00:00", "aliases": []}
        artifact = dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt")) | common
        artifact |= {key: self.artifacts[name][key] for key in ("digest", "digestAlgorithm")}
        artifact |= {"artifactSequence": collection, "artifactType": {"name": "model"}, "state": "COMMITTED"}
        artifact |= {"size": 1, "fileCount": 1, "tags": [], "ttlDurationSeconds": -2, "ttlIsInherited": False}
        membership = common | {"artifactCollection": collection, "artifact": artifact}
        return {"project": {"artifactCollectionMembership": membership}}

    def FetchArtifactManifest(self, id):
        return {"artifact": {"currentManifest": {"file": {"directUrl": f"{self.url}/{id}/manifest"}}}}

    def GetArtifactMembershipFileUrls(self, collection, **_):
        names = json.loads(self.files[f"/{collection}/manifest"])["contents"]
        edges = [{"node": {"name": name, "directUrl": f"{self.url}/{collection}/{name}"}} for name in names]
        membership = {"files": {"pageInfo": {"hasNextPage": False, "endCursor": None}, "edges": edges}}
        return {"project": {"artifactCollection": {"__typename": "ArtifactSequence", "artifactMembership": membership}}}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.owner.received += content
        return content

    def reply(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        server, body = self.server.owner, json.loads(self.body())
        if self.path.endswith("/file_stream"):
            answer = server.stream(server.runs[self.path.split("/")[-2]], **body)
        else:
            operation = re.search(r"(?:query|mutation) (\w+)", body["query"])[1]
            answer = {"data": getattr(server, operation, lambda **_: {})(**body.get("variables") or {})}
        self.reply(json.dumps(answer).encode())

    def do_PUT(self):
        self.server.owner.files[self.path] = self.body()
        self.reply(b"")

    def do_GET(self):
        self.reply(self.server.owner.files[self.path])
