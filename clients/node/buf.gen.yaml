version: v2
clean: true
inputs:
  - directory: ../../protos
    paths:
      - ../../protos/gpuferry/v1/ferry.proto
      - ../../protos/gpuferry/v1/memory.proto
plugins:
  - local: protoc-gen-es
    out: src/generated
    opt: [target=ts, import_extension=js]
