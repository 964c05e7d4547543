# Three nodes, for clients on this machine at localhost:9092, 9094 and 9096:
#   docker compose -f packaging/compose.yaml up --wait
name: hayase

x-node: &node
  image: hayase
  # Without this, Compose would look for an image of that name in a public registry.
  pull_policy: never
  restart: unless-stopped
  # A stop hands leadership over and syncs every log.
  stop_grace_period: 5m

x-settings: &settings
  HAYASE_CONTROLLER_QUORUM_VOTERS: 1@node-1:9093,2@node-2:9093,3@node-3:9093
  HAYASE_LISTENERS: INTERNAL://:9092,HOST://:19092
  HAYASE_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT
  HAYASE_INTER_BROKER_LISTENER_NAME: INTERNAL

services:
  node-1:
    <<: *node
    environment:
      <<: *settings
      HAYASE_NODE_ID: 1
      HAYASE_ADVERTISED_LISTENERS: INTERNAL://node-1:9092,HOST://localhost:9092
    ports: ["127.0.0.1:9092:19092"]
    volumes: ["data-1:/var/lib/kafka/data"]
  node-2:
    <<: *node
    environment:
      <<: *settings
      HAYASE_NODE_ID: 2
      HAYASE_ADVERTISED_LISTENERS: INTERNAL://node-2:9092,HOST://localhost:9094
    ports: ["127.0.0.1:9094:19092"]
    volumes: ["data-2:/var/lib/kafka/data"]
  node-3:
    <<: *node
    environment:
      <<: *settings
      HAYASE_NODE_ID: 3
      HAYASE_ADVERTISED_LISTENERS: INTERNAL://node-3:9092,HOST://localhost:9096
    ports: ["127.0.0.1:9096:19092"]
    volumes: ["data-3:/var/lib/kafka/data"]

volumes:
  data-1:
  data-2:
  data-3:
