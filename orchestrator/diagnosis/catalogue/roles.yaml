# Lines that identify the role of a log whose file name does not.

- id: role-etcd
  kind: role
  role: etcd
  match: ["^etcd:", "^etcdmain:", "^etcdserver/", ^etcd on unsupported, ^starting an etcd server, ready to serve client requests]
- id: role-nats
  kind: role
  role: nats
  match: [^Starting nats-server, ^Listening for client connections on, ^Starting JetStream]
- id: role-frontend
  kind: role
  role: frontend
  match: ["Starting HTTP(S) service"]
- id: role-client
  kind: role
  role: client
  match:
    - ^Starting initial single prompt test run
    - "^Maximum request concurrency:"
    - ^Starting main benchmark run
    - Serving Benchmark Result
    - ^Starting AIPerf
- id: role-supervisor
  kind: role
  role: supervisor
  match: [^Sweep Orchestrator, ^Starting infrastructure services, "^Model is not ready, waiting for", "^Critical process '"]
