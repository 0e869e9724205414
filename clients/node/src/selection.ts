/** Ways to name some of a region's bytes. */

import type { MessageInitShape } from "@bufbuild/protobuf";
import { type Connection, rpc } from "./connection.js";
import { FerryError } from "./errors.js";
import type { IndexSchema, SelectionSchema } from "./generated/gpuferry/v1/memory_pb.js";
import { allExact, exact, exactIfGiven, type Int } from "./integers.js";
import { Lease, type LeaseOptions } from "./lease.js";

/** One term of an index: a position, positions, a slice, or all the dimensions left over. */
export type Index = Int | Iterable<Int> | { start?: Int; stop?: Int; step?: Int } | "...";

type Fields = Omit<MessageInitShape<typeof SelectionSchema>, "$typeName" | "$unknown">;

let lastLeaseId = 0n;

export class Selection {
  readonly #fields: Fields;

  constructor(
    protected readonly connection: Connection,
    fields: Fields,
  ) {
    this.#fields = fields;
  }

  /** A lease, whose token reaches only this selection of the client's own region. */
  async lease({ write, transfers, timeout }: LeaseOptions = {}): Promise<Lease> {
    const request = { id: ++lastLeaseId, selection: this.#fields, write, transfers, timeout };
    const { token } = await this.connection.call(rpc.lease, request);
    return new Lease(this.connection, request.id, token);
  }

  static encode(selection: Selection | string, sender: Connection): Fields {
    if (typeof selection === "string") return { target: { case: "token", value: selection } };
    // To another client, the same region number would mean other memory.
    if (selection.connection !== sender) {
      throw new FerryError("INVALID_ARGUMENT", "a region belongs to another client");
    }
    return selection.#fields;
  }

  protected narrowed(fields: Fields): Fields {
    return { ...this.#fields, ...fields };
  }
}

/** A whole region or part. Used bare, it selects all of itself. */
export class Indexable extends Selection {
  /** Indexes each part as PyTorch does: `select({}, [3, 1])` is `[:, [3, 1]]`. */
  select(...index: Index[]): Selection {
    return new Selection(this.connection, this.narrowed({ index: index.map(encodeIndex) }));
  }

  /** Byte ranges of one contiguous part. A single number stands for every span. */
  spans(offsets: Int | Iterable<Int>, lengths: Int | Iterable<Int>): Selection {
    const spans = {
      offsets: { values: allExact("offsets", offsets) },
      lengths: { values: allExact("lengths", lengths) },
    };
    return new Selection(this.connection, this.narrowed({ spans }));
  }
}

function encodeIndex(term: Index): MessageInitShape<typeof IndexSchema> {
  if (term === "...") return { kind: { case: "ellipsis", value: true } };
  if (typeof term !== "object") return { kind: { case: "at", value: exact("index", term) } };
  if (Symbol.iterator in term) {
    return { kind: { case: "array", value: { values: allExact("index", term) } } };
  }
  const slice = {
    start: exactIfGiven("start", term.start),
    stop: exactIfGiven("stop", term.stop),
    step: exactIfGiven("step", term.step),
  };
  return { kind: { case: "slice", value: slice } };
}
