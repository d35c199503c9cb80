// Short names for the types that are generated from the server's OpenAPI file.

import type { components } from "./schema";

type Schemas = components["schemas"];

export type CachedModel = Schemas["CachedModel"];
export type Caller = Schemas["CallerDescription"];
export type Device = Schemas["DeviceDescription"];
export type EngineOffer = Schemas["EngineOffer"];
export type EngineStats = Schemas["EngineStats"];
export type ErrorReply = Schemas["ErrorReply"];
export type Family = Schemas["FamilySummary"];
export type Key = Schemas["KeyDescription"];
export type LaunchPlan = Schemas["LaunchPlan"];
export type LaunchProgress = Schemas["LaunchProgress"];
export type LaunchRequest = Schemas["LaunchRequest"];
export type Model = Schemas["ModelDescription"];
export type ModelType = Family["model_type"];
export type NewKey = Schemas["NewKey"];
export type PlannedReplica = Schemas["PlannedReplica"];
export type Replica = Schemas["ReplicaDescription"];
export type ReplicaStats = Schemas["ReplicaStats"];
export type Worker = Schemas["WorkerDescription"];
