/** One attach stream and the typed calls made in its name. All use of gRPC is here. */

import type { Writable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, DescMethod, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";
import { decodeError, FerryError } from "./errors.js";
import { FerryService } from "./generated/gpuferry/v1/ferry_pb.js";

export const rpc = FerryService.method;
export const LONGEST_TIMER_MS = 2 ** 31 - 1;

type Method<Kind> = DescMethod & { methodKind: Kind };
type Request<M extends DescMethod> = MessageInitShape<M["input"]>;
type Response<M extends DescMethod> = MessageShape<M["output"]>;

const CHANNEL_OPTIONS = {
  "grpc.max_receive_message_length": -1, // Describing 65,536 parts can pass the default 4 MiB.
  "grpc.use_local_subchannel_pool": 1, // Or a new client inherits an old one's back-off.
  "grpc.enable_http_proxy": 0,
};

export class Connection {
  readonly #channel: grpc.Client;
  readonly #header = new grpc.Metadata();
  readonly #patienceMs: number;
  /** The calls in progress, each as the function that fails it. */
  readonly #calls = new Set<(reason: FerryError) => void>();
  #attachment?: grpc.Call;
  #watchdog?: NodeJS.Timeout;
  #ended?: FerryError;

  constructor(address: string, credentials: grpc.ChannelCredentials, patienceMs: number) {
    this.#channel = new grpc.Client(address, credentials, CHANNEL_OPTIONS);
    this.#patienceMs = patienceMs;
  }

  /** Why the client has ended, if it has. */
  get ended(): FerryError | undefined {
    return this.#ended;
  }

  attach(name: string | undefined): Promise<void> {
    return this.#run((resolve) => {
      const stream = this.#serverStream(rpc.attach, { name });
      stream.on("data", ({ welcome, farewell }: Response<typeof rpc.attach>) => {
        if (farewell) this.end(decodeError(farewell.code, farewell.message));
        if (!welcome) return;
        this.#header.set("gpuferry-client", welcome.client);
        resolve();
      });
      stream.on("error", (error: grpc.ServiceError) => {
        const code = this.#header.get("gpuferry-client").length
          ? grpc.status.UNAVAILABLE
          : error.code;
        this.end(decodeError(code, causeOf(error)));
      });
      stream.on("end", () => this.end(new FerryError("UNAVAILABLE", "the daemon has hung up")));
      return (this.#attachment = stream);
    });
  }

  /** Fails every call, present and future. The daemon then releases all that the client held. */
  end(reason: FerryError): void {
    if (this.#ended) return;
    this.#ended = reason;
    for (const fail of this.#calls) fail(reason);
    this.#attachment?.cancel();
    this.#channel.close();
  }

  call<M extends Method<"unary">>(method: M, request: Request<M>): Promise<Response<M>> {
    return this.#run((resolve, reject) =>
      this.#channel.makeUnaryRequest(
        ...wire(method),
        encode(method.input, request),
        this.#header,
        (error, response) => (error ? reject(translate(error)) : resolve(response!)),
      ),
    );
  }

  upload<M extends Method<"client_streaming">>(
    method: M,
    requests: readonly Request<M>[],
  ): Promise<Response<M>> {
    return this.#run((resolve, reject) => {
      const stream = this.#channel.makeClientStreamRequest(
        ...wire(method),
        this.#header,
        (error, response) => (error ? reject(translate(error)) : resolve(response!)),
      );
      pipeline(function* () {
        for (const request of requests) yield encode(method.input, request);
      }, stream as Writable).catch(reject);
      return stream;
    });
  }

  download<M extends Method<"server_streaming">>(
    method: M,
    request: Request<M>,
    take: (response: Response<M>) => void,
  ): Promise<void> {
    return this.#run((resolve, reject) => {
      const stream = this.#serverStream(method, request);
      stream.on("error", (error: grpc.ServiceError) => reject(translate(error)));
      stream.forEach(take).then(resolve, reject);
      return stream;
    });
  }

  #serverStream<M extends DescMethod>(method: M, request: Request<M>) {
    const bytes = encode(method.input, request);
    return this.#channel.makeServerStreamRequest(...wire(method), bytes, this.#header);
  }

  async #run<T>(
    start: (resolve: (value: T) => void, reject: (reason: unknown) => void) => grpc.Call,
  ): Promise<T> {
    if (this.#ended) throw new FerryError("UNAVAILABLE", this.#ended.message);
    let fail!: (reason: FerryError) => void;
    let call: grpc.Call | undefined;
    try {
      return await new Promise<T>((resolve, reject) => {
        this.#calls.add((fail = reject));
        this.#watchdog ??= setInterval(() => this.#probe(), this.#patienceMs);
        call = start(resolve, reject);
      });
    } catch (error) {
      call?.cancel();
      throw error;
    } finally {
      this.#calls.delete(fail);
      if (!this.#calls.size) this.#watchdog = void clearInterval(this.#watchdog);
    }
  }

  /** A call may rightly wait for hours, so the deadline is on another that never should. */
  #probe(): void {
    const deadline = Date.now() + this.#patienceMs;
    this.#channel.makeUnaryRequest(...wire(rpc.status), Buffer.of(), { deadline }, (error) => {
      if (error) this.end(new FerryError("UNAVAILABLE", "the daemon does not answer"));
    });
  }
}

/** A method's path and codecs. Requests come encoded: gRPC would report a bad one as INTERNAL. */
function wire<M extends DescMethod>(method: M) {
  return [
    `/${method.parent.typeName}/${method.name}`,
    (request: Buffer) => request,
    (response: Buffer) => fromBinary<M["output"]>(method.output, response),
  ] as const;
}

function encode<S extends DescMessage>(schema: S, fields: MessageInitShape<S>): Buffer {
  try {
    const bytes = toBinary(schema, create(schema, fields));
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  } catch (error) {
    throw new FerryError("INVALID_ARGUMENT", (error as Error).message);
  }
}

function translate(error: grpc.ServiceError): FerryError {
  return decodeError(error.code, causeOf(error));
}

const CAUSES: [RegExp, string][] = [
  [/ECONNREFUSED/, "nothing listens there (ECONNREFUSED)"],
  [/ENOENT/, "there is no socket there (ENOENT)"],
  [/EACCES/, "this user may not open its socket (EACCES)"],
  [/name resolution|ENOTFOUND/i, "its name cannot be resolved"],
  [/certificate|ssl|tls/i, "the TLS handshake failed; both ends need TLS from one authority"],
  [/method not found/i, "this daemon's release has no such call"],
  [/larger than max/i, "the request exceeds max_message_bytes"],
];

/** The daemon's own words, or ours in place of gRPC's. */
function causeOf({ code, details, metadata }: grpc.ServiceError): string {
  if (metadata?.get("gpuferry-refusal").length) return details;
  // A daemon of release 0.1 does not mark its refusals, but they begin as none of gRPC's do.
  if (/^((a|the|this|peer) |[a-z_]+: )/.test(details)) return details;
  const known = CAUSES.find(([mark]) => mark.test(details));
  const { UNAVAILABLE, CANCELLED, INTERNAL, UNKNOWN } = grpc.status;
  const isBroken = [UNAVAILABLE, CANCELLED, INTERNAL, UNKNOWN].includes(code);
  return known?.[1] ?? (isBroken ? "the connection has closed" : details);
}
