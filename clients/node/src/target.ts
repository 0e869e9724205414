/** Where a daemon is, as gRPC wants to be told. */

import { existsSync, lstatSync } from "node:fs";
import { resolve } from "node:path";

const SYSTEM_RUN_DIR = "/run/gpuferry";

/** The system's daemon comes first. The user's own counts only if nobody else could have made it. */
export function defaultTarget(): string {
  if (process.env.GPUFERRY_RUN_DIR) return process.env.GPUFERRY_RUN_DIR;
  const user = process.geteuid?.();
  if (!user || existsSync(`${SYSTEM_RUN_DIR}/grpc.sock`)) return SYSTEM_RUN_DIR;
  const own = `/tmp/gpuferry-${user}`;
  const found = lstatSync(own, { throwIfNoEntry: false });
  const isOursAlone = found?.isDirectory() && found.uid === user && !(found.mode & 0o022);
  return isOursAlone && existsSync(`${own}/grpc.sock`) ? own : SYSTEM_RUN_DIR;
}

export function address(target: string): string {
  if (target.startsWith("grpc://")) return target.replace("grpc://", "dns:");
  if (target.startsWith("grpc+unix://")) return target.replace("grpc+unix://", "unix:");
  return `unix:${resolve(target, "grpc.sock")}`;
}
