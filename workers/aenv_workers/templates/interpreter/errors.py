from http import HTTPStatus


class Refusal(Exception):
    status = HTTPStatus.BAD_REQUEST


class NotFound(Refusal):
    status = HTTPStatus.NOT_FOUND


class TooLarge(Refusal):
    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE


class NoKernel(Refusal):
    status = HTTPStatus.INTERNAL_SERVER_ERROR
