/** A client of the gpuferry daemon. Times are in seconds, and 64-bit results are `bigint`s. */

export { connect } from "./client.js";
export type { AllocateOptions, Client, ConnectOptions, Side, TransferOptions } from "./client.js";
export type { TransferFilters } from "./client.js";
export { type Code, FerryError, TimeoutError } from "./errors.js";
export type { StatusResponse as Status } from "./generated/gpuferry/v1/ferry_pb.js";
export type { Part } from "./generated/gpuferry/v1/memory_pb.js";
export type { Int } from "./integers.js";
export type { Lease, LeaseOptions } from "./lease.js";
export type { Region, RemoteRegion, ShareOptions } from "./regions.js";
export type { Index, Indexable, Selection } from "./selection.js";
export type { Receipt, Transfer } from "./transfer.js";
